"""Where the pipeline's output goes: the database, the outbox and the alert channels."""
