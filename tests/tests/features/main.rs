//! Rate limits, hedging, the circuit's further options, streams and chaos, on paused time.

mod attribute;
mod chaos;
mod circuit;
mod file;
mod hedge;
mod key_logs;
mod manual;
mod rate_limit;
mod stream;
mod support;
