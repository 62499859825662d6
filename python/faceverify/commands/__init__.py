"""One module per command, with `add_arguments(parser)` and `run(args)`. Its docstring is its help.

A command imports numerical libraries inside `run`, so that `--help` does not load them.

Every argument of type `Path` is an input, which `caffe.system.atomic_write` refuses to replace, except those named in
the module's `OUTPUT_ARGUMENTS` (default: `("out",)`). If an output argument names an existing file, the module's
`is_replaceable(args, path)` returns whether that is an earlier result of the same command on the same inputs.
"""

import pkgutil


def list_command_names() -> list[str]:
    """Return the names of the `faceverify` commands, in alphabetical order."""
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
