"""`doctor` and `demo`: whether this machine can do the job."""
