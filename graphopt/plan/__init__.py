"""The launch plan and its stored form. It is plain data, and all that the runtime needs."""
