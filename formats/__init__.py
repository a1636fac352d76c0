"""All that knows someone else's format. It imports only support/."""
