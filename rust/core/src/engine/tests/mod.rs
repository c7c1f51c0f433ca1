mod experts;
mod faults;
mod simulated;
mod toys;
