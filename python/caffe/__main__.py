from caffe.cli import main

main()
