from freqdiff.cli import main

main()
