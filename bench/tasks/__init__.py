"""How a job's data becomes batches and a score."""
