"""The record of who holds what, and of the work in progress."""
