"""Commands and live progress. No logic lives here, and nothing heavy is imported early."""
