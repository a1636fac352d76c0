"""What the six core files need that is not method. It imports nothing else of ours."""
