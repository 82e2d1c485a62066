collect_ignore = ["image"]  # test_image_libraries.py runs those, on other libraries
