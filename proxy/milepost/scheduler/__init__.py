"""Decide which backend serves a request, and which of those that wait goes first. Pure: the clock is an argument.

`choice` prices each backend's candidates in seconds, and picks one. A *session* is one conversation of a client's;
`sessions` knows where each last ran, and how likely it is to return. The tuned terms are in `milepost.core.tuning`.
"""
