// Finding our outputs, and the cells that they speak of, in a notebook.
import { ICodeCellModel, isCodeCellModel } from "@jupyterlab/cells";
import { NotebookPanel } from "@jupyterlab/notebook";

import { checksum, Mark, marksIn, Place } from "./records";

/** One output of findings. */
export interface Shown {
  cell: ICodeCellModel;
  index: number;
  marks: Mark[];
}

export function codeCellsOf(panel: NotebookPanel): ICodeCellModel[] {
  return [...(panel.model?.cells ?? [])].filter(isCodeCellModel);
}

export function findingsIn(cell: ICodeCellModel): Shown[] {
  const found: Shown[] = [];
  for (let index = 0; index < cell.outputs.length; index++) {
    const marks = marksIn(cell.outputs.get(index).metadata);
    if (marks) found.push({ cell, index, marks });
  }
  return found;
}

/** The latest last. A cell with no count is still running. */
export function findingsOf(panel: NotebookPanel): Shown[] {
  const order = ({ cell }: Shown) => cell.executionCount ?? Number.MAX_SAFE_INTEGER;
  return codeCellsOf(panel)
    .flatMap(findingsIn)
    .sort((a, b) => order(a) - order(b));
}

function hasSource(cell: ICodeCellModel, place: Place): boolean {
  return checksum(cell.sharedModel.getSource()) === place.cell?.checksum;
}

function hasCount(cell: ICodeCellModel, place: Place): boolean {
  return cell.executionCount !== null && cell.executionCount === place.cell?.count;
}

export function isAsItRan(cell: ICodeCellModel, place: Place): boolean {
  return hasCount(cell, place) && hasSource(cell, place);
}

/** It may have been rerun or edited since, but not both. */
export function cellOf(panel: NotebookPanel, place: Place): ICodeCellModel | undefined {
  const cells = codeCellsOf(panel);
  return [isAsItRan, hasSource, hasCount]
    .map((fits) => cells.find((cell) => fits(cell, place)))
    .find(Boolean);
}
