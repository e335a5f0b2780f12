//! The manual, the alerts and the dashboard agree with the code and with each other.
#![cfg(test)]

mod examples;
mod links;
mod monitoring;
mod reference;
