"""The vocabulary, the command line's manners, hardware and safe writing. It imports nothing else of ours."""
