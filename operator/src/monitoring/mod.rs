//! Metrics: the token that guards those of every Millrace pod, the relay that passes them to `kubectl millrace`, and
//! the objects' conditions as gauges.

pub mod gauges;
pub mod relay;
pub mod token;
