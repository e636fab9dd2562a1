"""The public ops. Each has a folder with its API, launch plan, pure-JAX form and samples."""
