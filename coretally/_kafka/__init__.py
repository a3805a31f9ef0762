"""What every stage shares about Kafka: connections, topics and whole-topic reads."""
