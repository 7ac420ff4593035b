"""Records as tables: CSV, TSV, xlsx and Parquet, read into and written from their JSON form."""
