"""Write webdataset shards in parallel, and read them sequentially or by index."""
