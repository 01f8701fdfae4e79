from onnxreduce._cli.app import main

main()
