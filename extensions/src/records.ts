// What the kernel says of a finding. workbench/render/links.py writes these.

export interface Place {
  label: string;
  line: number;
  /** The line as it was typed. */
  text: string;
  /** The execution count and the CRC-32 of a cell's source. */
  cell?: { count: number | null; checksum: number };
  file?: string;
}

export interface Fix {
  place: Place;
  before: string;
  after: string;
}

export interface Mark {
  place: Place;
  label: string;
  isCause: boolean;
  hover: string[];
}

/** Of an output. A notebook's file can hold anything under our key. */
export function marksIn(metadata: unknown): Mark[] | null {
  const marks = (metadata as { workbench?: { marks?: unknown } } | undefined)?.workbench?.marks;
  return Array.isArray(marks) ? marks.filter(isMark) : null;
}

function isMark(value: unknown): value is Mark {
  const mark = value as Partial<Mark> | null;
  return isPlace(mark?.place) && Array.isArray(mark.hover);
}

export function isPlace(value: unknown): value is Place {
  const place = value as Partial<Place> | null | undefined;
  return Number.isInteger(place?.line) && typeof place?.text === "string";
}

export function checksum(text: string): number {
  let sum = ~0;
  for (const byte of new TextEncoder().encode(text)) {
    sum ^= byte;
    for (let bit = 0; bit < 8; bit++) sum = (sum >>> 1) ^ (sum & 1 ? 0xedb88320 : 0);
  }
  return ~sum >>> 0;
}
