"""Apache Kafka as a child process, for deployments that configure no broker."""
