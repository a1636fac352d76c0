"""All that knows someone else's format. It imports only the vocabulary and the errors."""
