from coretally._cli import main

main()
