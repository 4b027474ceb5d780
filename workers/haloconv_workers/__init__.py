"""What runs on one block of a volume. Private: the public interface is `haloconv`."""
