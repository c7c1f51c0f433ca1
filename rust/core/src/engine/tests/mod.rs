mod faults;
mod simulated;
mod toys;
