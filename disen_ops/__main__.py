from disen_ops.cli import main

main()
