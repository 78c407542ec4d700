def report_engines(engine_paths):
    return __import__("berth.launch").launch.list_engines(engine_paths)
