"""From a graph to steps on strided views: fusion, placement and the memory plan, for any device."""
