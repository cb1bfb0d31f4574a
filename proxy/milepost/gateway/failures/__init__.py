"""What a request does when its backend is absent, fails, stalls or crashes."""
