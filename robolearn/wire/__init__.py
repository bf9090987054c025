"""Protobuf messages and ZeroMQ sockets."""
