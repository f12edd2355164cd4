"""The only package that imports Lightning. Each module holds the private API that its one job needs."""
