"""A store on each node of a Ray job, and refs that Ray carries between them."""
