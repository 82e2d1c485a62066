class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        assert isinstance(stream, Stream)


class Event:
    def record(self, stream=None):
        assert stream is None or isinstance(stream, Stream)

    def synchronize(self):
        pass
