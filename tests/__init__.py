import os

# As `warpvane capacity` sets it for itself, which is too late where a test runs it in this process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
