"""The made-up company whose GPUs `warpvane demo` serves: its clusters, its teams' work, and its past."""
