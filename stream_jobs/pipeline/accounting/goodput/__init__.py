"""Works out which of the time that runs held their GPUs was lost, and to what."""
