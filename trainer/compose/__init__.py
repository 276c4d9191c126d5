"""From a command line and YAML files to a `RunConfig`, by Hydra."""
