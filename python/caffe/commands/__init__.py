"""The `caffe` subcommands, which define `run(args)`, and Caffe's standalone tools, which define `main(argv)`."""
