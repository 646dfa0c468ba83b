"""What runs on the host while a program waits. It knows nothing of jaxprs."""
