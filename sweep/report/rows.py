from sweep.analysis.rows import method_of, played_sessions

__all__ = ["method_of", "played_sessions"]
