"""From a request to a Job: the data, the code, the requirements and the folders."""
