"""What the commands do around a model or a store. It imports model.py, data.py, formats/ and support/."""
