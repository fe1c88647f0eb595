"""Replicas on Ray Serve, behind one router that knows where state is."""
