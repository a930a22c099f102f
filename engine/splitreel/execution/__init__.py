"""The one path that every rank runs (encode, denoise, decode), and the processes that run it."""
