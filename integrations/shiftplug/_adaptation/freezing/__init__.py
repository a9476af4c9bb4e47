"""A method as a plain module that learns no more, and that module as a file."""
