"""Reading files, parquet tables and videos, wherever they are stored."""
