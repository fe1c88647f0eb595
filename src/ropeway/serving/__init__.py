"""The registry of served models, and stored responses."""
