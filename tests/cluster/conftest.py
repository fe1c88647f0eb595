from tests.support.loopback_only import is_isolated

# test_on_ray.py runs these, in a network namespace.
collect_ignore = [] if is_isolated() else ["on_ray"]
