"""Reading and writing datasets, and cutting them into samples. Nothing here knows about policies."""
