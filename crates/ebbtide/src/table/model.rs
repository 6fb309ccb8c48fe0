//! Model checks of the table, run by `make test-model`.
