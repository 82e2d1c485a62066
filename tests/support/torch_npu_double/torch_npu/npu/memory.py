NPUPluggableAllocator = object
