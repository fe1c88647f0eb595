"""The ASGI application around the services, and the uvicorn server that runs it."""
